//! Names the kernel functions that hold given addresses.

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufRead, BufReader};

#[derive(Default)]
pub struct Symbols {
    names: HashMap<u64, String>,
}

impl Symbols {
    /// Takes a name as the kernel prints it.
    pub fn learn(&mut self, address: u64, symbol: &str) {
        self.names.insert(address, function_name(symbol).to_owned());
    }

    /// Reads `/proc/kallsyms` once if any of the addresses is new.
    pub fn resolve(&mut self, addresses: impl Iterator<Item = u64>) {
        let mut wanted: Vec<u64> = addresses
            .filter(|address| *address != 0 && !self.names.contains_key(address))
            .collect();
        if wanted.is_empty() {
            return;
        }
        wanted.sort_unstable();
        wanted.dedup();
        let symbols = match File::open("/proc/kallsyms") {
            Ok(file) => nearest_symbols(BufReader::new(file), &wanted),
            Err(_) => vec![String::new(); wanted.len()],
        };
        for (address, symbol) in wanted.into_iter().zip(symbols) {
            self.learn(address, &symbol);
        }
    }

    /// Empty when it is not known.
    pub fn name(&self, address: u64) -> String {
        self.names.get(&address).cloned().unwrap_or_default()
    }
}

/// Without `.isra.0` or ` [module]`. The kernel prints a bare address when it has no name.
fn function_name(symbol: &str) -> &str {
    symbol.split(['.', ' ', '\t', '\n']).next().filter(|name| !name.starts_with("0x")).unwrap_or("")
}

/// The last symbol at or before each of the sorted addresses. Modules list theirs in no order.
fn nearest_symbols(mut kallsyms: impl BufRead, wanted: &[u64]) -> Vec<String> {
    let mut nearest = vec![(0, String::new()); wanted.len()];
    let mut line = String::new();
    while kallsyms.read_line(&mut line).is_ok_and(|length| length > 0) {
        if let Some((start, name)) = text_symbol(&line)
            && let Some(best) = nearest.get_mut(wanted.partition_point(|&address| address < start))
            && start > best.0
        {
            best.0 = start;
            name.clone_into(&mut best.1);
        }
        line.clear();
    }
    // An address with no symbol since the previous address lies in the same function.
    for index in 1..nearest.len() {
        if nearest[index].0 == 0 {
            nearest[index] = nearest[index - 1].clone();
        }
    }
    nearest.into_iter().map(|(_, name)| name).collect()
}

fn text_symbol(line: &str) -> Option<(u64, &str)> {
    let (address, rest) = line.split_once(' ')?;
    let name = rest.strip_prefix(['t', 'T', 'w', 'W'])?.trim();
    // Arm's mapping symbols and local labels lie inside functions.
    (!name.starts_with(['$', '.'])).then_some((u64::from_str_radix(address, 16).ok()?, name))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(kallsyms: &str, wanted: &[u64]) -> Vec<String> {
        let symbols = nearest_symbols(kallsyms.as_bytes(), wanted);
        symbols.iter().map(|symbol| function_name(symbol).to_owned()).collect()
    }

    #[test]
    fn finds_functions_in_the_kernel_and_in_unsorted_modules() {
        let kallsyms = "1000 T udp_rcv\n1100 t ip_rcv_core.isra.0\n1110 t $x\n1200 D data\n\
                        9100 t tun_net_xmit\t[tun]\n9000 t tun_get_user\t[tun]\n";
        assert_eq!(
            names(kallsyms, &[0x10, 0x1010, 0x1020, 0x1120, 0x9001, 0x9101]),
            ["", "udp_rcv", "udp_rcv", "ip_rcv_core", "tun_get_user", "tun_net_xmit"]
        );
    }

    #[test]
    fn hidden_addresses_name_nothing() {
        assert_eq!(names("0000 T udp_rcv\n0000 T tcp_v4_rcv\n", &[0x1010]), [""]);
    }
}
