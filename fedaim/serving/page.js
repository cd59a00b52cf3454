// Whatever comes from the server is set as text, never as markup.
const $ = id => document.getElementById(id);
const percent = share => share > 0.995 ? "over 99%" : `${Math.round(100 * share)}%`;
let tasks = null;
let turn = 0;  // a reply is shown only while its image is still the chosen one

function show(id, text) {
  $(id).textContent = text || "";
  $(id).hidden = !text;
}

function report(text, hasFailed = false) {
  $("status").textContent = text;
  $("status").className = hasFailed ? "failed" : "";
}

async function call(path, body) {
  const token = $("token").value.trim();
  const headers = token ? {Authorization: `Bearer ${token}`} : {};
  const reply = await fetch(path, {method: body ? "POST" : "GET", headers, body}).catch(() => {
    throw new Error("The server did not answer. Check that fedaim serve is still running.");
  });
  if (reply.status === 401) {
    $("token-row").hidden = false;
    throw new Error(token ? "That is not this server's token." : "This server needs its token.");
  }
  const content = await reply.json();
  if (!reply.ok) throw new Error(content.error.message);
  return content;
}

async function learnModel() {
  const [model] = (await call("v1/models")).data;
  tasks = model.tasks;
  document.title = $("name").textContent = model.id;
  $("uncalibrated").hidden = model.calibrated;
  $("question-row").hidden = !tasks.includes("vqa");
  $("question").required = tasks.every((task) => task === "vqa");
  $("send").textContent = tasks.includes("vqa") ? "Ask" : "Describe";
  if (tasks.length > 1) $("question-label").textContent = "Question, or nothing for a caption";
}

function showResult(result) {
  const text = result.answer ?? result.caption;
  const meaning = !result.calibrated ? "not calibrated"
    : result.question ? "the chance that this answer is right" : "the share of its words that are expected to be right";
  const others = (result.top ?? []).slice(1).map(other => `${other.answer} (${percent(other.probability)})`);
  show("asked", result.question);
  show("unsure", result.unsure && `I cannot say: ${result.unsure}.`);
  show("text", result.unsure ? `My guess: ${text}` : text);
  show("confidence", result.confidence !== null && `Confidence: ${percent(result.confidence)} (${meaning})`);
  show("others", others.length && `Less likely: ${others.join(", ")}`);
  show("concepts", result.concepts.length && `Concepts that bore on it: ${result.concepts.join(", ")}`);
  show("warnings", result.warnings.join(" "));
  $("figure").hidden = !result.look;
  if (result.look) $("look").src = result.look;
  $("result").hidden = false;
}

function forgetResult() {
  $("result").hidden = true;
  report("");
  return ++turn;
}

$("form").onsubmit = async event => {
  event.preventDefault();
  const mine = forgetResult();
  report("Working…");
  try {
    if (!tasks) await learnModel();
    const body = new FormData();
    const question = tasks.includes("vqa") && $("question").value.trim();
    if (!question && tasks.every((task) => task === "vqa")) throw new Error("Type a question.");
    for (const file of $("files").files) body.append("image", file, "image");
    if (question) body.append("question", question);
    body.append("look", "true");
    const result = await call(question ? "ask" : "caption", body);
    if (mine !== turn) return;
    showResult(result);
    report("");
  } catch (error) {
    if (mine === turn) report(error.message, true);
  }
};

$("files").onchange = forgetResult;
document.ondragover = event => {
  event.preventDefault();
  $("drop").className = "over";
};
document.ondragleave = () => $("drop").className = "";
document.ondrop = event => {
  event.preventDefault();
  $("drop").className = "";
  if (!event.dataTransfer.files.length) return;
  $("files").files = event.dataTransfer.files;
  forgetResult();
};
learnModel().catch(error => report(error.message, true));
