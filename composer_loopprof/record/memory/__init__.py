"""Reading how much memory the job has, what holds it, and what an error says when it runs out."""
