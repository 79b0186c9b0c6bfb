//! Shares the server's connections out among the addresses that want them.

use std::{collections::HashMap, net::IpAddr};

use tokio::task::{AbortHandle, Id};

const CONNECTIONS: usize = 4096;
/// Room for a large pool behind one NAT address.
const CONNECTIONS_PER_ADDRESS: usize = 1024;

pub(super) struct ConnectionLimit {
    most: usize,
    most_per_address: usize,
    /// Oldest first.
    by_address: HashMap<IpAddr, Vec<AbortHandle>>,
    address_of: HashMap<Id, IpAddr>,
}

impl Default for ConnectionLimit {
    fn default() -> Self {
        Self::new(CONNECTIONS, CONNECTIONS_PER_ADDRESS)
    }
}

impl ConnectionLimit {
    pub fn new(most: usize, most_per_address: usize) -> Self {
        Self {
            most,
            most_per_address,
            by_address: HashMap::new(),
            address_of: HashMap::new(),
        }
    }

    /// False once every slot has an address of its own. Further clients then wait in the backlog.
    pub fn may_have_room(&self) -> bool {
        self.by_address.len() < self.most
    }

    /// If all slots are taken, the address with the most gives one up, so that a few nodes of one
    /// cluster cannot keep every other cluster's machines from booting.
    pub fn make_room(&mut self, address: IpAddr) -> bool {
        let held = self.by_address.get(&address).map_or(0, Vec::len);
        if held >= self.most_per_address {
            return false;
        }
        if self.address_of.len() < self.most {
            return true;
        }
        let most = self.by_address.values().max_by_key(|slots| slots.len());
        // The newest has the least to lose.
        let Some(newest) = (most.filter(|slots| slots.len() > held + 1)).and_then(|it| it.last())
        else {
            return false;
        };
        newest.abort();
        self.leave(newest.id());
        true
    }

    pub fn take(&mut self, address: IpAddr, connection: AbortHandle) {
        self.address_of.insert(connection.id(), address);
        self.by_address.entry(address).or_default().push(connection);
    }

    pub fn leave(&mut self, connection: Id) {
        if let Some(address) = self.address_of.remove(&connection)
            && let Some(slots) = self.by_address.get_mut(&address)
        {
            slots.retain(|slot| slot.id() != connection);
            if slots.is_empty() {
                self.by_address.remove(&address);
            }
        }
    }
}
