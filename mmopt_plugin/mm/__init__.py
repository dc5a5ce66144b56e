"""Private. Thin adapters between configs, mmengine, mmcv 1.x and the rest of the package."""
