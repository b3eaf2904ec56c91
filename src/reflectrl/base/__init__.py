"""What every part uses: errors, files, CSV, statistics and child processes."""
