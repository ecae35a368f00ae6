"""What the tests share: made-up machines, compiled OpenMP code and ways to run ompplace."""
