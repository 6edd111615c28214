"""What the lessons share: a small GPT, its text, figures, widgets and graders."""
