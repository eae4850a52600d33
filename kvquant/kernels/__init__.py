"""One interface, `backends`, over the back ends that read and write pages."""
