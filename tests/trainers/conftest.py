from views.conftest import tokenizer, trl_templates  # noqa: F401
