export const sleep = (ms: number) => new Promise((resume) => setTimeout(resume, ms));
