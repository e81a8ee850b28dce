"""How the nodes of one step reach each other, and merge what they say."""
