"""SGLang's attention backend. `layers` and `steps` need no SGLang, and the other modules import it."""
