"""Decision trees and their ensembles. ``cart`` grows the trees for all of them."""
