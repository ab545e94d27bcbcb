"""The commands that work on tasks: grading one, screening many, grading again, and publishing their images."""
