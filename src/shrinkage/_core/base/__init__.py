"""Arrays on any device, linear algebra, cores and memory, random draws and the certificate."""
