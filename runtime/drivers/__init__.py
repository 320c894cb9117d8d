"""One driver a backend. Each imports its GPU library, so each is imported only when it is asked for."""
