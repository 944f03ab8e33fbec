"""Token generation on a paged cache. It knows no model: see `request.Decoder` for what one provides."""
