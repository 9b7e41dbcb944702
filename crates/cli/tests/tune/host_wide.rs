//! Settings that belong to the whole host.

use dropsleuth_lab::wait_until;

use super::*;

pub fn require_disposable() {
    let is_set = std::env::var("DROPSLEUTH_DISPOSABLE_HOST").is_ok_and(|value| value == "1");
    assert!(is_set, "this test changes the whole host: run it with scripts/guest.sh");
}

pub fn read(file: &str) -> String {
    std::fs::read_to_string(file).unwrap().split_whitespace().collect::<Vec<_>>().join(" ")
}

#[test]
#[ignore = "changes the whole host"]
fn sysctls_interrupts_and_irqbalance_are_changed_and_put_back() {
    require_disposable();
    let desk = Desk::new();
    std::fs::copy("/bin/sleep", desk.file("irqbalance")).unwrap();
    let balancer = Helper::start(Command::new(desk.file("irqbalance")).arg("300"));
    wait_until("it sleeps", || Ok(balancer.stat(3) == "S")).unwrap();
    let name = |irq: u32| std::fs::read_to_string(format!("/sys/kernel/irq/{irq}/actions"));
    let irq = (0..256).find(|&irq| name(irq).is_ok_and(|name| name.contains("virtio"))).unwrap();
    let files = [
        "/proc/sys/net/core/netdev_max_backlog".to_owned(),
        "/proc/sys/net/core/rps_sock_flow_entries".to_owned(),
        "/proc/sys/net/ipv4/neigh/default/gc_thresh3".to_owned(),
        "/proc/sys/net/ipv4/tcp_mem".to_owned(),
        format!("/proc/irq/{irq}/smp_affinity_list"),
    ];
    let now = || files.each_ref().map(|file| read(file));
    let (old, new) = (now(), ["4000", "32768", "8192", "30000 40000 60000", "1"]);
    desk.write_plan(json!([
        {"setting": "net.core.netdev_max_backlog", "old": old[0], "new": new[0]},
        {"setting": "net.core.rps_sock_flow_entries", "old": old[1], "new": new[1]},
        {"setting": "net.ipv4.neigh.default.gc_thresh3", "old": old[2], "new": new[2]},
        {"setting": "net.ipv4.tcp_mem", "old": old[3], "new": new[3]},
        {"setting": "irqbalance", "old": "on", "new": "off"},
        {"setting": "irq-affinity", "irq": irq, "irq_name": name(irq).unwrap().trim(),
         "old": old[4], "new": new[4]},
    ]));
    desk.tune("apply plan --yes").expect_status(0);
    assert_eq!((now(), balancer.stat(3)), (new.map(str::to_owned), "T".to_owned()));
    desk.undo();
    assert_eq!(now(), old);
    assert_ne!(balancer.stat(3), "T");
}
