//! The query API that Prometheus and VictoriaMetrics share.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use crate::fleet::{Trait, Window};
use crate::http::client::Client;
use crate::time;

/// How far before a moment its last sample may lie, as in Prometheus.
pub const LOOKBACK_S: u64 = 300;
/// The label that tells the parts of one answer apart.
const PART: &str = "dropsleuth_part";

/// Is told the path and the fields of each request.
pub type Observer<'a> = &'a dyn Fn(&str, &[(&str, &str)]);

pub struct Server<'a> {
    pub client: &'a Client,
    pub url: &'a str,
    /// Only series with these labels are read.
    pub only: &'a [Trait],
    pub window: Window,
    pub observer: Observer<'a>,
}

#[derive(Deserialize)]
struct Answer {
    data: Data,
    #[serde(default, rename = "isPartial")]
    is_partial: bool,
}

#[derive(Deserialize)]
struct Data {
    result: Vec<Series>,
}

#[derive(Deserialize)]
pub struct Series {
    #[serde(rename = "metric")]
    pub labels: BTreeMap<String, String>,
    value: Option<(f64, String)>,
    #[serde(default)]
    values: Vec<(f64, String)>,
}

/// A job and an instance.
pub type TargetKey = (String, String);

impl Series {
    pub fn label(&self, name: &str) -> &str {
        self.labels.get(name).map_or("", String::as_str)
    }

    pub fn part(&self) -> &str {
        self.label(PART)
    }

    pub fn target(&self) -> TargetKey {
        (self.label("job").to_owned(), self.label("instance").to_owned())
    }

    /// The labels that the target or the exporter gave it.
    pub fn own_labels(&self) -> impl Iterator<Item = (&str, &str)> {
        let labels = self.labels.iter().map(|(name, value)| (name.as_str(), value.as_str()));
        labels.filter(|(name, _)| ![PART, "__name__", "job", "instance"].contains(name))
    }

    pub fn value(&self) -> u64 {
        self.value.as_ref().and_then(|(_, text)| whole(text)).unwrap_or(0)
    }

    /// Microseconds and values.
    pub fn samples(&self) -> impl Iterator<Item = (u64, u64)> {
        self.values.iter().filter_map(|(at, text)| Some((time::from_seconds(*at), whole(text)?)))
    }
}

fn whole(text: &str) -> Option<u64> {
    text.parse().ok().filter(|value: &f64| value.is_finite()).map(|value| value.round() as u64)
}

/// A PromQL string; JSON's escapes are all valid there.
fn quote(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}

/// A matcher for series whose `label` is one of `values`.
pub fn one_of<'a>(label: &str, values: impl IntoIterator<Item = &'a str>) -> String {
    let escape = |c: char| r"\.+*?()|[]{}^$".contains(c).then_some('\\').into_iter().chain([c]);
    let values: BTreeSet<String> =
        values.into_iter().map(|value| value.chars().flat_map(escape).collect()).collect();
    format!("{label}=~{}", quote(&Vec::from_iter(values).join("|")))
}

impl Server<'_> {
    /// A selector for the metric `name`, which may be empty, with more matchers.
    pub fn select(&self, name: &str, matchers: &[String]) -> String {
        let only = self.only.iter().map(|(label, value)| format!("{label}={}", quote(value)));
        let matchers: Vec<_> = matchers.iter().cloned().chain(only).collect();
        if matchers.is_empty() { name.into() } else { format!("{name}{{{}}}", matchers.join(",")) }
    }

    /// `function` over the metric's samples in the window.
    pub fn over(&self, function: &str, name: &str) -> String {
        format!("{function}({}[{}s])", self.select(name, &[]), self.window.seconds())
    }

    /// The metric's last sample before the window.
    pub fn before(&self, name: &str) -> String {
        let (series, window) = (self.select(name, &[]), self.window.seconds());
        format!("last_over_time({series}[{LOOKBACK_S}s] offset {window}s)")
    }

    /// Several named expressions in one query, at the end of the window.
    pub fn parts<'p>(
        &self,
        parts: impl IntoIterator<Item = (&'p str, String)>,
    ) -> Result<Vec<Series>> {
        let tag = |(name, query)| format!(r#"label_replace({query},"{PART}","{name}","","")"#);
        self.instant(&parts.into_iter().map(tag).collect::<Vec<_>>().join(" or "))
    }

    pub fn instant(&self, query: &str) -> Result<Vec<Series>> {
        self.ask("query", &[("query", query), ("time", &stamp(self.window.until))])
    }

    /// At the start of the first step and the end of each.
    pub fn stepped(&self, query: &str) -> Result<Vec<Series>> {
        let window = self.window;
        let [start, end, step] = [window.first_step(), window.until, window.step()].map(stamp);
        self.ask(
            "query_range",
            &[("query", query), ("start", &start), ("end", &end), ("step", &step)],
        )
    }

    fn ask(&self, what: &str, fields: &[(&str, &str)]) -> Result<Vec<Series>> {
        // Without this, VictoriaMetrics moves the times of a query to suit its cache.
        let fields = [fields, &[("nocache", "1")]].concat();
        let path = format!("/api/v1/{what}");
        (self.observer)(&path, &fields);
        let body = self.client.post_form(&format!("{}{path}", self.url), &fields)?;
        let answer: Answer = serde_json::from_slice(&body)
            .context("its answer is not that of Prometheus's query API")?;
        ensure!(
            !answer.is_partial,
            "part of its storage did not answer, so hosts would be left out"
        );
        Ok(answer.data.result)
    }
}

fn stamp(micros: u64) -> String {
    format!("{}.{:03}", micros / time::SECOND, micros % time::SECOND / 1000)
}
