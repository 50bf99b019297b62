"""Functions from tables to tables: joins, repeats, outside rewards and the choice of what to train on."""
