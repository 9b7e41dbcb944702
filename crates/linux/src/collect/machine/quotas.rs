//! CPU quotas of cgroups, version 1 and 2.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use dropsleuth_core::model::Quota;

use super::{files, number};

const ROOT: &str = "/sys/fs/cgroup";

/// The quotas above these threads, each with all the time that it ever throttled.
pub fn above(tids: impl Iterator<Item = u32>) -> Vec<Quota> {
    let own: BTreeSet<PathBuf> = tids.filter_map(directory).collect();
    let all = own.iter().flat_map(|own| own.ancestors().take_while(|up| up.starts_with(ROOT)));
    all.collect::<BTreeSet<_>>().into_iter().filter_map(quota).collect()
}

fn directory(tid: u32) -> Option<PathBuf> {
    let memberships = files::read(format!("/proc/{tid}/task/{tid}/cgroup")).ok()?;
    let groups = || memberships.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
    let version_1 = groups().find(|(controllers, _)| controllers.split(',').any(|c| c == "cpu"));
    let (controllers, path) = version_1.or_else(|| groups().find(|(all, _)| all.is_empty()))?;
    Some(Path::new(ROOT).join(controllers).join(path.trim_start_matches('/')))
}

fn quota(directory: &Path) -> Option<Quota> {
    let (new, old) = (directory.join("cpu.max"), directory.join("cpu.cfs_quota_us"));
    let (file, quota_us, period_us) = match files::read(&new) {
        Ok(max) => {
            let (quota, period) = max.trim().split_once(' ')?;
            (new, quota.parse().ok()?, period.parse().ok()?)
        }
        Err(_) => (old.clone(), number(old)?, number(directory.join("cpu.cfs_period_us"))?),
    };
    let stat = files::read(directory.join("cpu.stat")).ok()?;
    let throttled_us = stat.lines().find_map(|line| match line.split_once(' ')? {
        ("throttled_usec", us) => us.parse().ok(),
        ("throttled_time", ns) => Some(ns.parse::<u64>().ok()? / 1000),
        _ => None,
    });
    Some(Quota { file: file.to_string_lossy().into_owned(), quota_us, period_us, throttled_us })
}
