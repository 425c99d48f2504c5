"""The catalogue of problems that come with tfmgpu. Importing it registers them."""

from tfmgpu_problems import translate as translate
