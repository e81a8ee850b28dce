"""The secrets, certificates and broker settings of a secured cluster."""
