"""The models that a site trains. Other packages know them only through `seam`, `catalog` and `folder`."""
