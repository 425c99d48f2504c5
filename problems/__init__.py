"""The catalogue of problems that come with tfmgpu. Importing it registers them."""

from tfmgpu_problems import algorithmic, corpora, forecast, images, translate

__all__ = ["algorithmic", "corpora", "forecast", "images", "translate"]
