"""A request's job, the admission of videos, and streamed decoding. Never imports SGLang."""
