//! The groups of counters. Thinning, the view and the agent's record all go through this list.

use super::{Counters, Device, Namespace};

/// Names the owner's fields that hold counters. The names are stored in the agent's record.
macro_rules! counter_groups {
    ($owner:ident in $groups:ident: $($field:ident = $name:literal),*) => {
        /// One `T` for each group.
        #[derive(Debug, Default)]
        pub struct $groups<T> {
            $(pub $field: T,)*
        }

        impl<T> $groups<T> {
            pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut T> {
                [$(&mut self.$field),*].into_iter()
            }
        }

        impl $owner {
            pub fn groups(&self) -> impl Iterator<Item = &Counters> {
                [$(&self.$field),*].into_iter()
            }

            pub fn named_groups(&mut self) -> impl Iterator<Item = (&'static str, &mut Counters)> {
                [$(($name, &mut self.$field)),*].into_iter()
            }
        }
    };
}

counter_groups!(Device in DeviceGroups: stats = "link", driver_stats = "driver", queue_stats = "queues");
counter_groups!(Namespace in NamespaceGroups: protocols = "protocols", ovs = "ovs");
