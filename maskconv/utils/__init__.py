"""What every package needs: files, arguments, errors, and calling a user's model."""
