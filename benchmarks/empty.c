/* A library that does nothing, as the least that any preload costs. */
