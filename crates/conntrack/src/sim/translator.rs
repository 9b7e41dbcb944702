//! Keeps each entry's NAT port for as long as the entry lasts.

use foldhash::HashMap;

use super::Nat;
use super::agenda::Agenda;
use crate::Nanos;
use crate::nat::{Allocation, Binding, Ports, Tuple};
use crate::table::State;

#[derive(Debug)]
pub struct Translator {
    ports: Ports,
    /// Each connection's port, and when it is given back.
    leases: HashMap<Tuple, (Binding, Nanos)>,
    owners: HashMap<Binding, Tuple>,
    expiries: Agenda<Tuple>,
}

impl Translator {
    pub fn new(nat: &Nat, tenants: u32, seed: u64) -> Self {
        Self {
            ports: Ports::new(nat.allocator, nat.addresses, nat.ports.clone(), tenants, seed),
            leases: HashMap::default(),
            owners: HashMap::default(),
            expiries: Agenda::new(),
        }
    }

    /// Also gives the closed connection whose port was taken, if any.
    pub fn bind(&mut self, tuple: Tuple, now: Nanos) -> (Allocation, Option<Tuple>) {
        while let Some((at, old)) = self.expiries.due(now) {
            if self.leases.get(&old).is_some_and(|&(_, until)| until == at) {
                self.unbind(old);
            }
        }
        self.unbind(tuple);
        let allocation = self.ports.allocate(tuple);
        let Ok(binding) = allocation.binding else { return (allocation, None) };
        self.leases.insert(tuple, (binding, Nanos::MAX));
        let displaced = self.owners.insert(binding, tuple);
        if let Some(old) = &displaced {
            self.leases.remove(old);
        }
        (allocation, displaced)
    }

    pub fn finish(&mut self, tuple: Tuple, ending: State, until: Nanos) {
        let Some(lease) = self.leases.get_mut(&tuple) else { return };
        lease.1 = until;
        self.expiries.add(until, tuple);
        if matches!(ending, State::Closed | State::Reset) {
            self.ports.close(lease.0);
        }
    }

    pub fn unbind(&mut self, tuple: Tuple) {
        if let Some((binding, _)) = self.leases.remove(&tuple) {
            self.owners.remove(&binding);
            self.ports.release(binding);
        }
    }
}
