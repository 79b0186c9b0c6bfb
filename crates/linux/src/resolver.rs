//! Finding name servers that can be reached from another network namespace.

use std::net::Ipv4Addr;

/// The second is where systemd-resolved lists the servers behind its loopback stub.
const FILES: [&str; 2] = ["/etc/resolv.conf", "/run/systemd/resolve/resolv.conf"];

/// The parts of a `resolv.conf` that are of use to nodes and pods.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Resolver {
    pub servers: Vec<Ipv4Addr>,
    pub search: Vec<String>,
}

impl Resolver {
    /// This machine's, unless it has only servers on loopback or on IPv6.
    pub fn of_this_machine() -> Option<Self> {
        FILES
            .iter()
            .filter_map(|path| std::fs::read_to_string(path).ok())
            .map(|text| Self::parse(&text))
            .find(|resolver| !resolver.servers.is_empty())
    }

    pub fn parse(text: &str) -> Self {
        let mut resolver = Self::default();
        for line in text.lines() {
            let mut words = line
                .split_whitespace()
                .take_while(|word| !word.starts_with(['#', ';']));
            match words.next() {
                Some("nameserver") => resolver.servers.extend(
                    words
                        .next()
                        .and_then(|word| word.parse::<Ipv4Addr>().ok())
                        .filter(|server| !server.is_loopback() && !server.is_unspecified()),
                ),
                Some("search" | "domain") => {
                    resolver.search = words
                        .filter(|word| *word != ".")
                        .map(str::to_owned)
                        .collect();
                }
                _ => {}
            }
        }
        resolver
    }

    /// The text of a `resolv.conf`.
    pub fn render(&self) -> String {
        let mut text: String = self
            .servers
            .iter()
            .map(|server| format!("nameserver {server}\n"))
            .collect();
        if !self.search.is_empty() {
            text += &format!("search {}\n", self.search.join(" "));
        }
        text
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_reachable_servers_and_the_last_search_list_are_kept() {
        let resolver = Resolver::parse(
            "# nameserver 192.0.2.9\nnameserver 127.0.0.53\nnameserver 2001:db8::1\nnameserver\n\
             nameserver 192.0.2.1 # office\ndomain old.example\nsearch a.example . ; b.example\noptions edns0",
        );
        assert_eq!(
            resolver.render(),
            "nameserver 192.0.2.1\nsearch a.example\n"
        );
    }
}
