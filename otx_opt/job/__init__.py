"""What a job's steps share: its data, clock, workspace and teacher."""
