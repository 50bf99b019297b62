"""The one step between selection and the views: each conversation is masked, rewritten and fitted to the limit."""
