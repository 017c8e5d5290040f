"""Starting the processes of a job, and keeping them in step."""
