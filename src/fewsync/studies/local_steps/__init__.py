"""The study of when local steps beat one large batch per round."""
