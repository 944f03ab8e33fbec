"""All that makes inference differ from a plain forward pass. It knows no layer and no model."""
