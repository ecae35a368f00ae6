"""The programs that ompplace knows, and what their command lines say. Nothing here touches the system."""
