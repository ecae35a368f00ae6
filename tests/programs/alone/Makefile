only:
	@python pools.py sklearn
