"""What is stored: the cache spec, page ids and the page pool. No tensors live here."""
