"""Five splits of an outlier set's classes, for training on them cumulatively."""

import numpy as np

# CIFAR-100's superclasses in their published order (Krizhevsky 2009), four to a split.
_CIFAR100 = (
    "beaver dolphin otter seal whale aquarium_fish flatfish ray shark trout "
    "orchid poppy rose sunflower tulip bottle bowl can cup plate",
    "apple mushroom orange pear sweet_pepper clock keyboard lamp telephone television "
    "bed chair couch table wardrobe bee beetle butterfly caterpillar cockroach",
    "bear leopard lion tiger wolf bridge castle house road skyscraper "
    "cloud forest mountain plain sea camel cattle chimpanzee elephant kangaroo",
    "fox porcupine possum raccoon skunk crab lobster snail spider worm "
    "baby boy girl man woman crocodile dinosaur lizard snake turtle",
    "hamster mouse rabbit shrew squirrel maple_tree oak_tree palm_tree pine_tree willow_tree "
    "bicycle bus motorcycle pickup_truck train lawn_mower rocket streetcar tank tractor",
)


def five_splits(classes: tuple[str, ...]) -> list[list[str]]:
    """By superclass for CIFAR-100; for any other set, five runs of its classes in order."""
    splits = [names.split() for names in _CIFAR100]
    if set(classes) <= {name for split in splits for name in split}:
        return splits
    return [names.tolist() for names in np.array_split(np.array(classes), 5)]
