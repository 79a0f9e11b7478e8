"""How far predictions, decisions and curves move between refits."""
