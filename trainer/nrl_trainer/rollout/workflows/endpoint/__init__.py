"""The policy behind the HTTP APIs that agents speak. A request goes to the episode whose key it has."""
