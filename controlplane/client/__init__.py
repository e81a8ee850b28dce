"""The synchronous client, which the CLI uses too. It imports little, because each command pays for that."""
