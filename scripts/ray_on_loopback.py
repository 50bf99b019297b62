"""The `ray` command, for a second node on 127.0.0.1.

Ray's loopback mode accepts no second node, and its cluster mode swaps 127.0.0.1 for the address that leads to the
internet. The names changed here are private, which is why the tests pin Ray.
"""

import ray.util
from ray._private import ray_constants, services


def loopback(address=None):
    return "127.0.0.1"


if __name__ == "__main__":
    ray_constants.ENABLE_RAY_CLUSTER = True
    services.get_node_ip_address = ray.util.get_node_ip_address = loopback

    from ray.scripts.scripts import main

    main()
