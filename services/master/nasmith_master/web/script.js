"use strict";
const selectAll = (selector, root = document) => [...root.querySelectorAll(selector)];

async function sendRequest(method, url, body, headers = {}) {
  const isJson = body && !(body instanceof Blob);
  const response = await fetch(url, {
    method,
    body: isJson ? JSON.stringify(body) : body,
    headers: {"X-Nasmith": "1", ...(isJson && {"Content-Type": "application/json"}), ...headers},
  });
  const result = await response.json().catch(() => ({detail: response.statusText}));
  if (!response.ok) throw new Error(result.detail);
  return result;
}

function showAlert(message) {
  const alert = document.getElementById("alert");
  alert.textContent = message;
  if (message) alert.scrollIntoView({block: "nearest"});
}

// A live page refetches itself and replaces the sections that changed.
// The interval grows with the response time, to limit the load on the master.
let refreshTimer, lastRefreshTime;
async function refreshPage(force) {
  clearTimeout(refreshTimer);
  const startTime = (lastRefreshTime = performance.now());
  if (force || !document.hidden) {
    const response = await fetch(location.href, {headers: {Accept: "text/html"}}).catch(() => null);
    if ([401, 404].includes(response?.status)) return location.reload();
    const html = response?.ok && (await response.text());
    if (startTime !== lastRefreshTime) return;
    document.getElementById("offline").hidden = Boolean(html);
    if (html) {
      const newDocument = new DOMParser().parseFromString(html, "text/html");
      for (const section of selectAll("[data-refresh]")) {
        const newSection = newDocument.getElementById(section.id);
        const isInUse = section.querySelector("input:checked, details[open]");
        if (newSection && !isInUse && newSection.innerHTML !== section.innerHTML) replaceSection(section, newSection);
      }
      document.body.dataset.live = newDocument.body.dataset.live;
      localizeTimes();
    }
  }
  if (document.body.dataset.live === "True") refreshTimer = setTimeout(refreshPage, Math.max(1500, 8 * (performance.now() - startTime)));
}

function replaceSection(section, newSection) {
  const focusIndex = selectAll("a, button, input", section).indexOf(document.activeElement);
  const scrollOffsets = selectAll(".scroll", section).map((element) => element.scrollLeft);
  section.replaceChildren(...newSection.childNodes);
  selectAll(".scroll", section).forEach((element, index) => (element.scrollLeft = scrollOffsets[index] ?? 0));
  selectAll("a, button, input", section)[focusIndex]?.focus({preventScroll: true});
}

function localizeTimes() {
  for (const time of selectAll("time")) {
    time.textContent = new Date(time.dateTime).toLocaleString([], {dateStyle: "medium", timeStyle: "short"});
  }
}

document.addEventListener("click", async ({target}) => {
  const {method = "POST", url, body, confirmation, redirect} = target.dataset;
  if (!url || (confirmation && !confirm(confirmation))) return;
  target.disabled = true;
  try {
    const result = await sendRequest(method, url, body && JSON.parse(body));
    showAlert("");
    if (redirect) location.assign(redirect.replace("ID", result.id));
    else await refreshPage(true);
  } catch (error) {
    showAlert(error.message);
  }
  target.disabled = false;
});

document.addEventListener("change", ({target}) => {
  if (target.name === "trial") target.form.elements.compare.disabled = selectAll("input:checked", target.form).length !== 2;
  if (target.type === "file") target.form.elements.data.disabled = target.files.length > 0;
});

const submitHandlers = {
  async login({token}) {
    await sendRequest("POST", "/login", null, {Authorization: `Bearer ${token.value.trim()}`}).catch(() => {
      throw new Error("token: the token is invalid");
    });
    location.replace(location.pathname);
  },

  async search(fields) {
    const [file] = fields.upload.files;
    if (file) {
      const stem = file.name.replace(/\..*/, "").replace(/[^A-Za-z0-9]+/g, "-").replace(/^-|-$/g, "");
      const name = `${stem.slice(0, 60) || "data"}-${Date.now().toString(36)}`;
      await sendRequest("PUT", `/v1/datasets/${name}`, file).catch((error) => {
        throw new Error(`upload: ${error.message}`);
      });
      // Select the uploaded dataset, so that an error in another field does not require a second upload.
      fields.data.add(new Option(name, JSON.stringify({name}), true, true));
      fields.data.disabled = false;
      fields.upload.value = "";
    }
    if (!fields.data.value) throw new Error("data: choose a dataset or upload one");
    const spec = {data: JSON.parse(fields.data.value), budget: {}, limits: {}};
    for (const {name, value} of selectAll("[data-setting]")) {
      const [section, key] = name.split(".");
      if (value.trim() && key) spec[section][key] = value.trim();
      else if (value.trim()) spec[section] = value.trim();
    }
    location.assign(`/jobs/${(await sendRequest("POST", "/v1/jobs", spec)).id}`);
  },
};

// The API prefixes each cause with the name of its setting: "budget.time: ...; seed: ...".
function showErrors(form, message) {
  const formErrors = [];
  for (const cause of message ? message.split(/; (?=[\w.]+: )/) : []) {
    const field = selectAll("[name]", form).find(({name}) => cause.startsWith(`${name}:`) || cause.startsWith(`${name}.`));
    if (!field) {
      formErrors.push(cause);
      continue;
    }
    field.setAttribute("aria-invalid", "true");
    document.getElementById(`${field.name}-error`).textContent = cause.replace(/^[\w.]+: /, "");
  }
  showAlert(formErrors.join("; "));
  form.querySelector("[aria-invalid]")?.focus();
}

document.addEventListener("submit", async (event) => {
  const form = event.target, submitForm = submitHandlers[form.dataset.form], button = form.querySelector("button");
  if (!submitForm) return;
  event.preventDefault();
  selectAll("[aria-invalid]", form).forEach((field) => field.removeAttribute("aria-invalid"));
  selectAll(".error", form).forEach((element) => (element.textContent = ""));
  const label = button.textContent;
  [button.disabled, button.textContent] = [true, "Sending…"];
  showErrors(form, await submitForm(form.elements).catch((error) => error.message));
  [button.disabled, button.textContent] = [false, label];
});

localizeTimes();
if (document.body.dataset.live === "True") refreshTimer = setTimeout(refreshPage, 1500);
