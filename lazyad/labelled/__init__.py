"""Nodes inside labelled arrays and quantities, where the library's own code gives the meaning.

There is a module for each of pandas, xarray, pint and astropy, which is imported when an object of
that library is first met, and one for plain subclasses of ndarray. Each has these functions:

- `apply(function, args, kwargs)` runs a ufunc or a NumPy function on nodes and such objects;
- `holds_node(obj)` tells whether there is a node inside;
- `unwrapped(obj)` gives what np.asarray would, as a node, or else the object itself;
- `live(obj)` lets the object see nodes that were stored in an array whose memory it shares;
- `parts(obj)` gives the arrays of numbers inside, and a function that puts others in their place.

Those for pandas and xarray also have `relabelled(obj, array)`, which undoes np.asarray. Those for
units have `settings_of(obj)`, which `jit` compares in place of all that a unit or a registry holds.

A label or a unit is never dropped unless a plain call would drop it too.
"""
