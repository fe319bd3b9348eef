"""From the traces of some ranks to a verdict on the whole job."""
