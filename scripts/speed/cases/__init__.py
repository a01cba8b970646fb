"""The cases of scripts.speed.step."""
