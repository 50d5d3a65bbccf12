"""The `pipeline` runtime: many async runs in one replica, which holds no model."""
