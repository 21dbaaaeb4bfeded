"""SFT: a curriculum that turns the written steps of worked problems into thoughts."""
