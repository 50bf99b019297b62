"""Every table and view, declared once as a row class whose fields carry an Arrow type and a description."""
