"""`advise --measure`: times the model's tower on this machine, under each setting and attention back end."""
