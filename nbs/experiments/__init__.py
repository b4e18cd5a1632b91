"""The papermill notebooks, shipped as `vlm_hidden_evo.experiments`."""
