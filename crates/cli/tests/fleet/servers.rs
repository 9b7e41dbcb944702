//! Servers on loopback that end with the test.

use std::net::TcpListener;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use dropsleuth_agent::http::client::{Client, ClientOptions};
use dropsleuth_lab::wait_until;
use serde_json::Value;
use tempfile::TempDir;

use crate::support::{Outcome, command};

pub struct Server {
    child: Child,
    pub address: String,
    _folder: TempDir,
}

pub fn unused_address() -> String {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string()
}

pub fn client() -> Client {
    Client::new(ClientOptions::default()).unwrap()
}

impl Server {
    /// `make` is given the address and a folder. Returns once `path` answers.
    pub fn start(path: &str, make: impl FnOnce(&str, &Path) -> Command) -> Self {
        let (address, folder) = (unused_address(), tempfile::tempdir().unwrap());
        let log = folder.path().join("log");
        let mut command = make(&address, folder.path());
        command.env_remove("DROPSLEUTH_TOKEN").stdout(Stdio::null());
        let child = command.stderr(std::fs::File::create(&log).unwrap()).spawn();
        let child = child.expect("`scripts/setup.sh test` installs the servers");
        let mut server = Self { child, address, _folder: folder };
        wait_until("the server answers", || {
            assert!(server.child.try_wait()?.is_none(), "{}", std::fs::read_to_string(&log)?);
            Ok(client().get(&server.url(path), &[]).is_ok())
        })
        .unwrap();
        server
    }

    /// `samples` is in the OpenMetrics format.
    pub fn prometheus(config: &str, samples: Option<&str>) -> Self {
        Self::start("/-/ready", |address, folder| {
            std::fs::write(folder.join("config.yml"), config).unwrap();
            if let Some(samples) = samples {
                std::fs::write(folder.join("samples"), format!("{samples}# EOF\n")).unwrap();
                let mut load = Command::new("promtool");
                load.args(["tsdb", "create-blocks-from", "openmetrics", "samples", "data"]);
                Outcome::of(load.current_dir(folder)).expect_status(0);
            }
            let mut server = Command::new("prometheus");
            server.args(["--config.file=config.yml", "--storage.tsdb.path=data"]);
            server.arg(format!("--web.listen-address={address}")).current_dir(folder);
            server
        })
    }

    pub fn victoria_metrics(samples: &str) -> Self {
        let server = Self::start("/health", |address, folder| {
            let mut server = Command::new("victoria-metrics");
            server.args(["-storageDataPath=data", "-memory.allowedBytes=200MB", "-httpListenAddr"]);
            server.arg(address).current_dir(folder);
            server
        });
        let file = server._folder.path().join("samples");
        std::fs::write(&file, samples).unwrap();
        let mut load = Command::new("curl");
        load.args(["-fsS", "--noproxy", "*", "-T"]).arg(file);
        Outcome::of(load.arg(server.url("/api/v1/import/prometheus"))).expect_status(0);
        wait_until("all samples can be read", || {
            client().get(&server.url("/internal/force_flush"), &[])?;
            let stored =
                server.query(r#"sum(count_over_time({__name__!=""}[1d]) keep_metric_names)"#);
            Ok(stored == Some(samples.lines().count() as f64))
        })
        .unwrap();
        server
    }

    pub fn url(&self, path: &str) -> String {
        format!("http://{}{path}", self.address)
    }

    /// The value of the answer's first series.
    pub fn query(&self, query: &str) -> Option<f64> {
        let fields = [("query", query), ("nocache", "1")];
        let body = client().post_form(&self.url("/api/v1/query"), &fields);
        let answer: Value = serde_json::from_slice(&body.expect(query)).unwrap();
        answer["data"]["result"][0]["value"][1].as_str()?.parse().ok()
    }

    pub fn fleet(&self, more: &[&str]) -> Outcome {
        fleet(&[&["--prometheus", &self.url("")], more].concat())
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

pub fn fleet(arguments: &[&str]) -> Outcome {
    Outcome::of(command(["fleet"]).args(arguments).env_remove("DROPSLEUTH_TOKEN"))
}

#[track_caller]
pub fn host<'a>(json: &'a Value, name: &str) -> &'a Value {
    let found = json["hosts"].as_array().unwrap().iter().find(|host| host["host"] == name);
    found.unwrap_or_else(|| panic!("no host {name} in {}", json["hosts"]))
}

pub fn timeline_total(host: &Value) -> u64 {
    host["timeline"].as_array().unwrap().iter().filter_map(Value::as_u64).sum()
}
