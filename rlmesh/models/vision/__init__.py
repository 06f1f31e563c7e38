"""The vision encoders of vision-language models, and their image inputs."""
