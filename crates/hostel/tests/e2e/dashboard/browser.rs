//! `hostel dashboard`, and Chromium under its driver.

use std::{path::PathBuf, process::Stdio};

use base64::{Engine, engine::general_purpose::STANDARD};
use hostel_testkit::eventually;
use reqwest::Method;
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::{Child, Command},
};

/// The key under which WebDriver gives an element's ID.
const ELEMENT: &str = "element-6066-11e4-a52e-4f735466cecf";

pub struct Dashboard {
    pub process: Child,
    pub origin: String,
    pub query: String,
}

impl Dashboard {
    pub async fn start(mut command: Command) -> Self {
        command.args(["dashboard", "--port", "0", "--no-open"]);
        let mut process = command
            .stdout(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
            .unwrap();
        let line = BufReader::new(process.stdout.take().unwrap())
            .lines()
            .next_line()
            .await
            .unwrap()
            .unwrap();
        let (origin, query) = line.rsplit(' ').next().unwrap().split_once("/?").unwrap();
        Self {
            process,
            origin: origin.to_owned(),
            query: query.to_owned(),
        }
    }

    pub fn url(&self, path: &str) -> String {
        format!("{}{path}?{}", self.origin, self.query)
    }
}

pub fn client() -> reqwest::Client {
    reqwest::Client::builder().no_proxy().build().unwrap()
}

pub struct Browser {
    driver: Child,
    client: reqwest::Client,
    session: String,
    _profile: tempfile::TempDir,
}

impl Browser {
    pub async fn start() -> Self {
        let port = hostel_local::home::free_port([127, 0, 0, 1].into()).unwrap();
        let mut driver = Command::new("chromedriver");
        let driver = driver
            .arg(format!("--port={port}"))
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()
            .unwrap();
        eventually("the driver", || async {
            tokio::net::TcpStream::connect(("127.0.0.1", port))
                .await
                .ok()
        })
        .await;
        let profile = tempfile::tempdir().unwrap();
        let quiet = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update --disable-sync --no-proxy-server";
        let mut args = Vec::from_iter(quiet.split(' ').map(str::to_owned));
        args.push(format!("--user-data-dir={}", profile.path().display()));
        args.extend(
            nix::unistd::geteuid()
                .is_root()
                .then(|| "--no-sandbox".to_owned()),
        );
        let mut browser = Self {
            driver,
            client: client(),
            session: format!("http://127.0.0.1:{port}/session"),
            _profile: profile,
        };
        let session = browser
            .post(
                "",
                json!({"capabilities": {"alwaysMatch": {"goog:chromeOptions": {"args": args}}}}),
            )
            .await;
        browser.session += &format!("/{}", session["sessionId"].as_str().unwrap());
        browser.set_screen(1280, "light").await;
        browser
    }

    async fn send(&self, method: Method, path: &str, body: String) -> Value {
        let response = self
            .client
            .request(method, format!("{}{path}", self.session))
            .body(body)
            .send()
            .await
            .unwrap();
        let (status, text) = (response.status(), response.text().await.unwrap());
        assert!(status.is_success(), "{path}: {text:.600}");
        serde_json::from_str::<Value>(&text).unwrap()["value"].take()
    }

    async fn post(&self, path: &str, body: Value) -> Value {
        self.send(Method::POST, path, body.to_string()).await
    }

    async fn devtools(&self, command: &str, params: Value) -> Value {
        self.post(
            "/goog/cdp/execute",
            json!({"cmd": command, "params": params}),
        )
        .await
    }

    pub async fn open(&self, url: &str) {
        self.post("/url", json!({"url": url})).await;
    }

    /// A promise that the script returns is waited for.
    pub async fn run(&self, script: &str) -> Value {
        self.post("/execute/sync", json!({"script": script, "args": []}))
            .await
    }

    /// Types into an element. `\u{e007}` is the key Enter, which follows a link.
    pub async fn type_into(&self, selector: &str, text: &str) {
        let element = self
            .post(
                "/element",
                json!({"using": "css selector", "value": selector}),
            )
            .await;
        self.post(
            &format!("/element/{}/value", element[ELEMENT].as_str().unwrap()),
            json!({"text": text}),
        )
        .await;
    }

    /// Waits, without loading the page again, until it shows `words`. Returns all its text.
    pub async fn shows(&self, words: &str) -> String {
        eventually(&format!("the page to show {words:?}"), || async {
            self.run("return document.body?.innerText")
                .await
                .as_str()
                .filter(|it| it.contains(words))
                .map(str::to_owned)
        })
        .await
    }

    async fn set_screen(&self, width: u32, theme: &str) {
        let metrics =
            json!({"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": false});
        self.devtools("Emulation.setDeviceMetricsOverride", metrics)
            .await;
        self.devtools(
            "Emulation.setEmulatedMedia",
            json!({"features": [{"name": "prefers-color-scheme", "value": theme}]}),
        )
        .await;
    }

    /// The page fits each screen, and axe finds no serious fault in it. `HOSTEL_TEST_SCREENSHOTS` names a folder for pictures.
    pub async fn check_looks(&self, page: &str) {
        let axe = std::env::var("HOSTEL_TEST_AXE")
            .expect("HOSTEL_TEST_AXE names axe.min.js; scripts/test sets it");
        self.run(&std::fs::read_to_string(axe).unwrap()).await;
        for (width, theme) in [
            (400, "dark"),
            (2000, "light"),
            (1280, "dark"),
            (1280, "light"),
        ] {
            self.set_screen(width, theme).await;
            if let Some(folder) = std::env::var_os("HOSTEL_TEST_SCREENSHOTS") {
                let picture = self.devtools("Page.captureScreenshot", json!({})).await;
                let path = PathBuf::from(folder).join(format!("{page}-{width}-{theme}.png"));
                std::fs::write(
                    path,
                    STANDARD.decode(picture["data"].as_str().unwrap()).unwrap(),
                )
                .unwrap();
            }
            let faults = "return axe.run().then(it => it.violations.filter(it => ['serious', 'critical'].includes(it.impact)).map(it => [it.id, it.nodes[0].html]))";
            assert_eq!(
                self.run(faults).await,
                json!([]),
                "{page} at {width} in {theme}"
            );
            assert_eq!(
                self.run("return document.documentElement.scrollWidth <= innerWidth")
                    .await,
                true,
                "{page} is wider than {width}"
            );
        }
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        let group = nix::unistd::Pid::from_raw(self.driver.id().unwrap().try_into().unwrap());
        nix::sys::signal::killpg(group, nix::sys::signal::Signal::SIGKILL).ok();
    }
}
